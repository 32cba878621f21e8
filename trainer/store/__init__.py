"""What a run keeps: its folder, lock, record and checkpoints, and their migrations."""
