"""The per-channel tables that pass between the passes: one column a channel, and these rows."""

# Moments, float64. The mean is PIVOT + OFFSET: in two parts it survives any number of merges.
COUNT, PIVOT, OFFSET, VARIANCE = range(MOMENT_ROWS := 4)

# A forward's table, float64: the moments it used, then these. It is all that backward needs.
INVSTD, SCALE, BIAS = range(MOMENT_ROWS, TABLE_ROWS := 7)

# A forward's report, in the statistics dtype.
MEAN_OUT, VARIANCE_OUT, USED_MEAN, USED_INVSTD, USED_VARIANCE = range(REPORT_ROWS := 5)

# Gradient sums, float64, of 1, d = x - mean, g, and g * d. Here g is the gradient before the
# activation. Shards add up.
SUM_1, SUM_D, SUM_G, SUM_GD = range(SUM_ROWS := 4)
