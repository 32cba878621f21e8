"""What will run: the resolved settings, the batch, the data's shares and each tensor's sharding."""
