"""The template: a process that has a kernel's imports done, and of which each sandbox is a fork.

It is isolated too, sees none of the user's folders and never runs the code. `start` makes its environment, and
`server` imports the modules, makes sure that forks would share nothing that can change (`leftovers`), and forks.
A fork moves into the sandbox's isolation (`namespaces`), and there becomes its supervisor and its first kernel.
"""
