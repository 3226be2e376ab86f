# The next 6 temperatures of each station from its last 24 rows. A batch is N×24×2 features and N×6×1 targets.
#
#   gpufeed preview pipelines/forecast.yaml --set source.path=path/to/weather.csv
version: 1

source:
  type: table
  path: data/weather.csv  # in time order
  features: [temperature, wind]
  target: temperature
  target_type: float
  series: station  # no window holds rows of two
  window: 24
  target_steps: 6
  stride: 3

transforms:
  - standardize: {target: true}

loader:
  batch_size: 64
  shuffle: true

splits:
  train: {}
  val: {fraction: 0.2, last: true}  # the end of each station's rows. No window crosses into it
