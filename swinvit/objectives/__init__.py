"""What is minimised. Each objective is one file on the contract in `contract.py`."""
