"""Reports on finished and running runs. They need neither torch nor Lightning, apart from old run folders."""
