"""The Python interface, and the operations that it shares with the command line."""
