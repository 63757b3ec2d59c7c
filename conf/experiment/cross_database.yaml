# @package _global_
# Trains on three public databases and scores the fourth, for each in turn.
defaults:
  - override /split: leave_one_out

name: cross_database
combine: [busi, busbra, uclm, breast]
report: true
split: # the held-out database is the test, so the others keep most of their images for training
  val: 0.1
  test: 0.03
hydra:
  sweeper:
    params:
      dataset: busi,busbra,uclm,breast
