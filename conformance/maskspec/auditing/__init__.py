"""Running a whole model against the model laws."""
