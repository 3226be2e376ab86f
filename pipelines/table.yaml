# Classification from a CSV file, with the columns of the Palmer penguins data. A batch is (features, target).
#
#   gpufeed preview pipelines/table.yaml --set source.path=path/to/penguins.csv
version: 1

source:
  type: table
  path: data/penguins.csv
  target: species  # text, so a class. For a quantity in whole numbers, add `target_type: float`
  drop: [year]  # every other column is a feature
  categorical: [island, sex]  # one-hot
  missing: median  # of the training rows. Or drop, mean, keep, a number or error

transforms:
  - standardize  # val uses the means and deviations of train

loader:
  batch_size: 64
  shuffle: true

splits:
  train: {}
  val: {fraction: 0.2}  # held out by class: the same rows in every run
