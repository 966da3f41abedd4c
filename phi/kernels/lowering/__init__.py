"""What all backends share on the way from a planned call to its loops."""
