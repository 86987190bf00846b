# A detector of spam in text messages.
# Spam may be spaced out, disguised and padded without limit, with one character edit on top.
data:
  source: sms-spam
threat:
  epsilon: 1
  edits: [character, invisible, lookalike, spacing, append]
audit:
  benign: ham
  samples: 2000
