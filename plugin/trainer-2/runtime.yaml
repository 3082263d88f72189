# For Kubeflow Trainer 2. A TrainJob gives the image, and its `args` are those of `flyte-elastic run`.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: flyte-elastic
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # Pods that die, summed over the job. A worker that restarts inside its pod does not count.
              backoffLimit: 30
              # With this, Kubernetes replaces a pod only once it has failed, which one on an unreachable node does not.
              # Delete such a node, or taint it: docs/torchrun.md has the command.
              podFailurePolicy:
                rules:
                  # First, since a pod that is evicted or pre-empted may exit with any code.
                  - action: Ignore
                    onPodConditions:
                      - type: DisruptionTarget
                        status: "True"
                  # 2 is a wrong flag, and 70 the job's final failure. A new pod would change neither.
                  - action: FailJob
                    onExitCodes:
                      containerName: node
                      operator: In
                      values: [2, 70]
              template:
                spec:
                  restartPolicy: Never # A podFailurePolicy needs it. The Job replaces a failed pod under its index.
                  containers:
                    - name: node
                      image: flyte-elastic:set-by-the-trainjob
                      command: [flyte-elastic, run]
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts:
                        - name: shared-memory
                          mountPath: /dev/shm
                  volumes:
                    - name: shared-memory
                      emptyDir:
                        medium: Memory
