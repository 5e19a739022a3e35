"""Ranks the layers of several runs by how much their gradients grew.

Usage: python examples/spark_gradient_growth.py [RUN ...]

Without arguments, it first trains a small network at three learning rates, into runs/growth/.
"""

import shutil
import sys

import numpy as np
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import tevent
import tevent.spark


def gradient_growth(spark, runs):
    """The largest norm of each gradient, as a multiple of its first. A gradient that held NaN or
    Inf comes before all others, since `l2` covers only the finite elements."""
    nonfinite = F.col("nan_count") + F.col("posinf_count") + F.col("neginf_count") > 0
    return (
        tevent.spark.events(spark, runs)
        .where(F.col("name").startswith("gradient/"))
        .groupBy("run", "worker", "name")
        .agg(
            F.min_by("l2", F.when(F.col("l2") > 0, F.col("step"))).alias("first_norm"),
            F.max("l2").alias("peak_norm"),
            F.max_by("step", "l2").alias("peak_step"),
            F.min(F.when(nonfinite, F.col("step"))).alias("nonfinite_at"),
        )
        .withColumn("growth", F.col("peak_norm") / F.col("first_norm"))
        .orderBy(F.asc_nulls_last("nonfinite_at"), F.desc("growth"), "run", "name")
    )


def train(out_dir, learning_rate, steps=5):
    """Three linear layers learn to copy their input."""
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, 0.25, (16, 16)) for _ in range(3)]
    with tevent.Hook(
        out_dir, save_all=True, save_config=tevent.SaveConfig(save_interval=1)
    ) as hook:
        for _ in range(steps):
            hook.begin_step()
            activations = [rng.normal(size=(64, 16))]
            for weight in weights:
                activations.append(activations[-1] @ weight)
            error = (activations[-1] - activations[0]) / 64
            for layer in reversed(range(len(weights))):
                gradient, error = activations[layer].T @ error, error @ weights[layer].T
                hook.save_tensor(f"gradient/layer{layer}", gradient)
                weights[layer] -= learning_rate * gradient
    return out_dir


def main(runs):
    if not runs:
        shutil.rmtree("runs/growth", ignore_errors=True)
        runs = [train(f"runs/growth/lr-{rate}", rate) for rate in (0.01, 0.1, 0.3)]
    spark = SparkSession.builder.appName("gradient growth").getOrCreate()
    gradient_growth(spark, runs).show(20, truncate=False)


if __name__ == "__main__":
    main(sys.argv[1:])
