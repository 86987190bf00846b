# A detector of fraudulent Ethereum accounts, from a table.
# An account cannot erase its history, but can add to it.
data:
  source: ethereum
  # The threshold rests on the validation split's honest accounts, of which 1% must be more than a handful.
  validation_share: 0.15
threat:
  columns:
    Sent tnx: {direction: up, by: 20}
    Received Tnx: {direction: up, by: 20}
    Unique Received From Addresses: {direction: up, by: 20}
    Unique Sent To Addresses: {direction: up, by: 20}
    Total ERC20 tnxs: {direction: up, by: 20}
    total transactions (including tnx to create contract: {direction: up, by: 40}
    # Thirty days.
    Time Diff between first and last (Mins): {direction: up, by: 43200}
pool:
  architectures: [trees]
decision:
  false_alarms: 0.01
audit:
  benign: "0"
  samples: 4000
