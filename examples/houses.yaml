version: 1
source:
  type: table
  path: ../data/houses/sold.csv
  target: price
  target_type: float
  categorical: {district: embedding}
  missing: median
transforms:
  - standardize: {target: true}
loader: {batch_size: 100, shuffle: true, seed: 0}
output: {dict: true, fields: [features, categories, target, id]}
splits:
  val: {fraction: 0.2}
