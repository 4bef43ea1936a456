"""The differences between policies and classifiers, behind one interface."""
