"""The typed config, its YAML presets and the sharding rules."""
