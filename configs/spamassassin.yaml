# A detector of spam in e-mail.
# Spam may be disguised and padded without limit, with one edit on top. The threat is the default one.
data:
  source: spamassassin
decision:
  false_alarms: 0.02
audit:
  benign: ham
  samples: 2000
