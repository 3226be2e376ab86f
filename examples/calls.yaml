version: 1
source: {type: audio_folder, root: ../data/calls, sample_rate: 16000}
transforms:
  - random_clip: {seconds: 1}
  - random_gain: {decibels: [-6, 6]}
  - mel_spectrogram: {n_mels: 40}
  - amplitude_to_db: {top_db: 60}
  - normalize: {mean: -10, std: 15}
  - time_masking: {time_mask_param: 10}
loader: {batch_size: 16, shuffle: true, seed: 0, cache: true}
splits:
  val:
    fraction: 0.2
    transforms:
      - center_clip: {seconds: 1}
      - mel_spectrogram: {n_mels: 40}
      - amplitude_to_db: {top_db: 60}
      - normalize: {mean: -10, std: 15}
