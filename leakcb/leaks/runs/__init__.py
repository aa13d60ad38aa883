"""Growth from one run of a process to the next, and the models of earlier runs that are still alive."""
