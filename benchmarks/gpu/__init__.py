"""The cases of `make gpu-check`. Each runs in a process of its own."""
