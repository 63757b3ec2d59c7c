# Each key names one Lightning callback, as in early_stopping.yaml.
