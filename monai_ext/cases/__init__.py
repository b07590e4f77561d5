"""The table of cases: what a data set holds, whose each case is, and which side of the split it is on."""
