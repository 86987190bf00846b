"""Whatever is audited: a Keras model, a SavedModel, an estimator, a function or an endpoint."""
