"""One module for each kind of layer spec. A layer is written as it would be for one device."""
