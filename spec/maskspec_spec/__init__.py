"""What is right: conventions, contracts, the NumPy oracle and the laws."""
