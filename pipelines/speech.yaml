# Whole recordings with their transcripts, from Parquet shards as Hugging Face's hub has them, for speech recognition.
# A batch is as long as its longest recording, and `length` gives each one's frames, as a CTC loss needs them.
#
#   gpufeed preview pipelines/speech.yaml --set 'source.path=path/to/data/train-*.parquet'
version: 1

source:
  type: audio_table
  path: data/speech/train-*.parquet  # or a CSV file that names the sound files
  sample_rate: 16000

transforms:
  - mel_spectrogram: {n_fft: 400, hop_length: 160, n_mels: 80}
  - amplitude_to_db: {top_db: 80}
  - normalize: {mean: -20, std: 20}
  - frequency_masking: {freq_mask_param: 27}
  - time_masking: {time_mask_param: 100, p: 0.2}

loader:
  batch_size: 32
  sampler: by_length  # shuffled batches of like length
  cache: true  # each file is decoded once

output:
  fields: [audio, length, text]

splits:
  train: {}
  val:
    source: {path: data/speech/validation-*.parquet}
    transforms:
      - mel_spectrogram: {n_fft: 400, hop_length: 160, n_mels: 80}
      - amplitude_to_db: {top_db: 80}
      - normalize: {mean: -20, std: 20}
