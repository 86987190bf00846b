from mtd_tf.cli.main import main

main(prog_name="mtd-tf")
