from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["mtd_tf*"]), "mtd_tf.cli", "mtd_tf.configs"])
