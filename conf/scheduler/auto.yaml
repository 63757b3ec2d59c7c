# The module chooses: a warm-up and a cosine for semantic models, and Ultralytics' own for YOLO.
