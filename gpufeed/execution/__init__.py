"""How indices become batches. Engines add threads, devices and decoders to what is here."""
