# Copy this folder into MEDS_DEV/models as `mpvaa`. docs/predictors.md has the commands.
metadata:
  description: >-
    The Mixed Pooling Multi-View Attention Autoencoder, made causal, from mpvaa-jax. It trains without labels by
    forecasting each record. A task gets a linear probe on its frozen vectors, calibrated on the tuning split.
  links:
    - https://arxiv.org/abs/1910.06456
  contacts:
    - name: The mpvaa-jax developers
commands:
  unsupervised:
    train: >-
      python -m mpvaa_jax train --data "{dataset_dir}" --out "{output_dir}/run"
      --config "$([ {demo} = True ] && echo demo || echo default)"
  supervised:
    train: >-
      python -m mpvaa_jax fit "{model_initialization_dir}/run" --data "{dataset_dir}" --labels "{labels_dir}"
      --out "{output_dir}/predictor"
    predict: >-
      python "{model_dir}/predict_split.py" "{model_initialization_dir}/predictor" "{dataset_dir}" "{labels_dir}"
      "{split}" "{output_dir}/predictions.parquet"
