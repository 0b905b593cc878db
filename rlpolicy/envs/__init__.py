"""Building and stepping environments. Nothing here imports torch, so that worker processes need not.

`open_envs` turns an `EnvFactory` into an `EnvGroup`: `Envs` for one agent, or `AgentEnvs` for several. A group reaches
each environment through an `EnvHandle`, which its backend keeps in this process or in a worker.
"""
