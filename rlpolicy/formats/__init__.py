"""Recorded data: reading other people's formats, and writing our own. Nothing here imports torch.

The rest of the package uses three modules: `reading` (every way to read), `episodes` (the data types) and `recording`
(the writer). Behind `reading`, data goes through five stages:

1. `discovery` finds the files and chooses a `FileReader` for each: from `text`, `arrow`, `arrays`, `rllib` or `minari`.
2. A reader splits its file into `Block`s of steps, with the file's own column names and cell types (`blocks`).
   `whole_episodes` makes them of episodes that are stored whole, and `small_files` joins those of many files.
3. `conversion` turns a block into a `RowTable` of numbers under our column names (`steps`). It asks `schema` which
   column is which, and `cells` and `pickles` decode the values.
4. `scanning` goes through all blocks, numbers the episodes that have no id, and gathers facts about the whole dataset.
5. `assembly` checks, sorts and deduplicates the steps, and cuts them into `Episodes`.

`spaces` and `summary` then describe the episodes.
"""
