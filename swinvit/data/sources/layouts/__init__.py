"""Recognising how a data set is laid out: which splits it has, and where their images and labels are."""
