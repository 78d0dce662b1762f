import argparse


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    pass
