"""Pipeline parallelism: stages, the messages between them, and split backward passes."""
