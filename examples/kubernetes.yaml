# A standing store on Kubernetes. This manifest has not run on a real cluster.
#
# It needs an image with meshstore, and a ReadWriteMany claim named store-address. Jobs mount that
# claim too, run as the same user, and call ts.connect("/address/store.txt").
apiVersion: v1
kind: Service
metadata: {name: store}
spec:
  selector: {app: store}
  ports:
    - {name: controller, port: 26600}
    - {name: volume, port: 26601}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: store}
spec:
  replicas: 1
  strategy: {type: Recreate}  # never two stores behind one Service
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      containers:
        - name: serve
          image: your-image
          command: [meshstore, serve, --bind=0.0.0.0, --advertise=store, --port=26600,
                    --ports=26601, --replicas=2, --timeout=120, --address-file=/address/store.txt]
          resources: {limits: {memory: 64Gi}}
          volumeMounts: [{name: address, mountPath: /address}]
      volumes: [{name: address, persistentVolumeClaim: {claimName: store-address}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: store-workers}
spec:
  replicas: 3
  selector: {matchLabels: {app: store-worker}}
  template:
    metadata: {labels: {app: store-worker}}
    spec:
      containers:
        - name: worker  # reached at its pod's own address
          image: your-image
          command: [meshstore, worker, /address/store.txt, --ports=26601]
          resources: {limits: {memory: 64Gi}}
          volumeMounts: [{name: address, mountPath: /address, readOnly: true}]
      volumes: [{name: address, persistentVolumeClaim: {claimName: store-address}}]
