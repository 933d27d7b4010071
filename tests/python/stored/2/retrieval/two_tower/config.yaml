# Edit this, and train again with: headrace train config.yaml --output NEW_RUN
version: 2
data: [large.parquet]
target: item
item_columns: [brand]
item_features:
  item: {type: id, hash: true, lists: false}
  brand:
    type: number
    mean: 0.957498
    deviation: 0.568417
    boundaries: [0.5, 1.5, 2.5, 3.5]
    minimum: 0.0
    maximum: 4.0
history: history
features:
  history: {type: history, hash: true, max_length: 3, target: item}
inferred: true
model:
  name: two_tower
  dim: 4
  hidden: [8]
  dropout: 0.5
  options: {}
table: {optimizer: proximal, l2: 8.3e-05, lr: 0.002, weight_decay: 0.0, admit_after: 1, eviction:
    lru, dtype: float32, frozen: false, device: cpu}
training:
  epochs: 1
  batch_size: 32
  seed: 0
  shuffle: true
  lanes: 8
  memory_limit: "2GiB"
  optimizer: adam
  lr: 0.002
  weight_decay: 0.0
  warmup_steps: 0
  decay: constant
  accumulation: 1
  monitor: "ndcg@10"
  restore_best: true
  average: true
  recount: true
  negative_rate: 1.0
  negatives: 1024
  precision: float32
  wire: float32
tables: {}
