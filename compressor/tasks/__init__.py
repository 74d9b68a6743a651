"""The meaning of a model's outputs: losses, metrics and label validation.

To add a task, subclass `task.Task` in a new module and list it in `core.task_registry.TASKS`.
"""
