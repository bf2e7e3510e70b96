"""How `radixlib calibrate` times an engine, and turns the times into speeds."""
