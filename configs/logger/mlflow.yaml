mlflow:
  _target_: runner.logger.mlflow.MLflow
  tracking_uri: null  # null: MLFLOW_TRACKING_URI, or else mlflow.db in the folder below
  folder: ${oc.select:...directory.root,runs}/.mlflow
  experiment: null  # null: MLFLOW_EXPERIMENT_NAME, or else the run's name
  tags: {}
  timeout: 60  # seconds that the end of a run waits for the last rows
