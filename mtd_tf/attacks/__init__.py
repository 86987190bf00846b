"""The attacks, one family a file. An attack only proposes inputs; `mtd_tf.auditing` checks and scores them.

`mtd_tf.attacks.catalog` has them all, by class and by name.
"""
