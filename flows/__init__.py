"""The Prefect flow that runs the DAG of dvc.yaml, whose stages are in `tasks/`.

launch      `stepsift run`: the idle check, and then the flow
schedule    `stepsift schedule`: the flow as a Prefect deployment
refresh     the flow: it runs the stages, records the run and publishes it
dispatcher  one Prefect task for each stage, started when its inputs and a device are ready
worker      the stages' processes
plan        which stages a run covers, and which of them are stale
server      the local Prefect server
"""
