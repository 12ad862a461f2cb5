"""What every other package uses. Workers in other environments import parts of it, so this file imports nothing."""
