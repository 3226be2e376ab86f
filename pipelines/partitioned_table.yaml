# Regression on a table in Hive partitions, such as sales/year=2024/part-0.parquet, with embeddings for its categories.
# A batch is (features, categories, target, order_id).
#
#   gpufeed preview pipelines/partitioned_table.yaml --set source.path=path/to/sales
version: 1

source:
  type: table
  path: data/sales  # a folder, a glob or a list. The folders' names give the column `year`
  features: [price, discount, shop, product]
  categorical: {shop: embedding, product: embedding}  # `loader.dataset.category_counts` has their sizes
  target: revenue
  target_type: float

transforms:
  - standardize: {target: true}  # `loader.dataset.unstandardize(prediction)` is the way back

loader:
  batch_size: 256
  shuffle: true

output:
  fields: [features, categories, target, order_id]  # any column can come along

splits:
  train: {}
  val: {where: {year: 2024}}
