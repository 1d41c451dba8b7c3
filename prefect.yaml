# prefect work-pool create evolink --type process
# prefect deploy --all
# prefect worker start --pool evolink
name: evolink

definitions:
  pool: &pool
    name: evolink
  # Secrets come from the worker's environment, or from blocks that are named here.
  where: &where
    destination: "s3://your-bucket/evolink"
    # credentials: my-key
    # aws_block: aws-credentials/my-account
  what: &what
    manifest: "deployments/rows.csv"
    # notify: slack-webhook/budget-owners

deployments:
  - name: on-demand
    description: Prices a manifest, waits for approval, generates it and stores the results.
    entrypoint: deployments/flows.py:bulk_generate
    work_pool: *pool
    parameters:
      <<: [*where, *what]

  - name: nightly
    description: Buys whatever is new or changed in the manifest, once it is approved.
    entrypoint: deployments/flows.py:bulk_generate
    work_pool: *pool
    schedules:
      - cron: "0 2 * * *"
    # Runs queue. With CANCEL_NEW, Prefect would cancel an approved run that resumes while another works.
    concurrency_limit: 1
    parameters:
      <<: [*where, *what]
      max_failed: 2%
      # auto_approve_usd: 5
      # monthly_allowance_usd: 100

  - name: hourly
    description: Finishes the approved submissions of a crashed or cancelled run, and stores their results.
    entrypoint: deployments/flows.py:collect_results
    work_pool: *pool
    schedules:
      - cron: "30 * * * *"
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    parameters:
      <<: *where
      timeout: 3000
