"""Reading, writing and indexing webdataset tars."""
