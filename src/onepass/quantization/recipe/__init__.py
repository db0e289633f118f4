"""`onepass quantize`: making a package, one layer at a time."""
