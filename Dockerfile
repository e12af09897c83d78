# A worker image for Dataflow and Flink, with no TensorFlow. From the environment that will launch the jobs:
#   python -m beam_jobs.worker_package dist/worker
#   docker build --build-arg BEAM=2.79.0 --tag IMAGE .
# BEAM must be the launcher's version.
ARG BEAM=2.79.0
FROM apache/beam_python3.14_sdk:${BEAM}
COPY dist/worker/*.whl /tmp/worker/
RUN pip install --no-cache-dir /tmp/worker/*.whl && rm -r /tmp/worker
