version: 1
source:
  type: arrays
  fields:
    input: {path: ../data/weather/weather.h5, key: forecast, kind: map, layout: NCHW}
    target: {path: ../data/weather/weather.h5, key: observed/rain, kind: map, layout: NCHW}
transforms:
  - random_crop: {size: 64}
  - normalize: {field: input}
loader: {batch_size: 8, shuffle: true, seed: 0}
splits:
  val:
    fraction: 0.2
    last: true
    transforms:
      - normalize: {field: input}
