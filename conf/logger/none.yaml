# Curves go to history.csv alone.
