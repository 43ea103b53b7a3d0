"""What a run is: its model, callbacks, position in the data and history."""
