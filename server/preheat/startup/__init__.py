"""What the commands and the cluster both need to start a server: its settings, and the assembly of its parts."""
