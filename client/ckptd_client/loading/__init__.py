"""From a checkpoint back into live state: match keys, agree, read, and finish."""
