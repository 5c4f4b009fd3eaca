# Two pods of eight GPUs. Set the image, the script and the counts; then: kubectl apply -f indexed-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # Headless, so that each pod has a name: train-0.train, train-1.train.
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0  # A pod that came back alone could not join; --max_restarts restarts all ranks together.
  template:
    spec:
      subdomain: train  # The Service's name.
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: example.com/train:latest
          # Kubernetes tells a pod its index but not the count, so --num_machines repeats `completions`.
          command: [rankcall, launch, --num_machines, "2", --shutdown_timeout, "100", train.py]
          terminationMessagePolicy: FallbackToLogsOnError  # `kubectl describe pod` then shows the cause.
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: shm  # A pod's own /dev/shm has 64 MB, too little for NCCL and for loader workers.
          emptyDir:
            medium: Memory
